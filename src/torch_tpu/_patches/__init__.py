"""Every change that Systole makes to another library. `table.py` gathers them."""
