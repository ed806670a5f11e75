"""Reading numbers, dates and codes as people write them."""
