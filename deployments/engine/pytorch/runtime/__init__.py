"""What a rank has around it: its device, its memory, its threads and the other ranks."""
