"""Memory and checkpoint sizes, and how well they are planned."""
