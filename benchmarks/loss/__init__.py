"""What each level and format does to the loss."""
