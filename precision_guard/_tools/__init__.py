"""What users run beside a guarded fit: the audit, `reproduce` and fingerprints."""
