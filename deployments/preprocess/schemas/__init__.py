"""JSON schemas as people write them: `tidy` gives one spelling, and `loosen` what a grammar can enforce."""
