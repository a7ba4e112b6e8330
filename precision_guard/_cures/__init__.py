"""Applying a policy: modules that run in a wider type, and weights that are updated in fp32."""
