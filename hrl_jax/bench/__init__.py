"""What each kind of credit costs and buys."""
