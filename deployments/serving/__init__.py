"""What the stages' `deployment.py` files share of Ray Serve."""
