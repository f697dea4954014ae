"""Model families, loading, and prompts."""
