"""A MEDS source with its `code_map` and its split, opened in one call."""
