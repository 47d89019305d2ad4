"""Models and predictions in forms that work elsewhere."""
