"""PDFs and long texts as an agent's input."""
