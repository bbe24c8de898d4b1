"""What an embedding layer and an optimizer share about a table."""
