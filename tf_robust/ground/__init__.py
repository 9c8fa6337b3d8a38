"""What every other package stands on: errors, files, randomness and arithmetic on batches."""
