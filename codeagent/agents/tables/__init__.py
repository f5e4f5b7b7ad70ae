"""Tables in words for a model: what each column holds, and how the tables join."""
