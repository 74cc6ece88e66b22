"""Tables, models, constraints and plans: frozen data, its validation and its files."""
