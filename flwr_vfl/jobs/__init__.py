"""Turn a validated job description into apps, and run them."""
