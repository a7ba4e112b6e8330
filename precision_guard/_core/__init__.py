"""Names that pickles of version 0.1.0 refer to. Nothing else imports this package."""
