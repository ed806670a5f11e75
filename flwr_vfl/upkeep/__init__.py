"""List, delete and clean what the stores of either side keep."""
