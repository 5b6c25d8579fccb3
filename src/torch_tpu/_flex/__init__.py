"""FlexAttention. Its functions of the user's are Python, so its loops are built here."""
