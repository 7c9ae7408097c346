"""Our sampling fields in the library's terms, and the logits processor for those that it lacks."""
