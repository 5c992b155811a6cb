"""Context parallelism: the format of its link, its traffic, its memory and its loss."""
