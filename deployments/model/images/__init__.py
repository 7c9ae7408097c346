"""An image-text model's processor, and the pictures that it is given."""
