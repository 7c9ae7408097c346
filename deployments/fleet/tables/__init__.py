"""What the coordinator holds for all replicas. A new one learns it again from them."""
