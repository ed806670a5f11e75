"""What crosses between the label holder and a party, and how each side checks it."""
