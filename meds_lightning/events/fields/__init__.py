"""What users put in `fields`: further tensors for each token, or for each label."""
