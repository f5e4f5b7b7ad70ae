"""Checks for slips that give a wrong answer and no error. They only watch: the code does the same without them."""
