"""Reading answers and boxes out of completions, and scoring them."""
