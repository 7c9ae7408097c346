"""How many groups a model needs. Groups measure `demand`; the `scaler` decides from it, on any clock."""
