"""Present the analyses' results as an HTML page and as plots. Nothing is analysed here."""
