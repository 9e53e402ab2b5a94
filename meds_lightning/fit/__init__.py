"""What is learnt: fitting, encoding, the vocabulary, its saved form, its comparison with data."""
