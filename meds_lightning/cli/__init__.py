"""What users run from a shell."""
