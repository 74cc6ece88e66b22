"""What a rank holds of the tables. A lookup and an update are two calls."""
