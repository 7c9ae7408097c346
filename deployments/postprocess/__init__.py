"""From token ids to answers: detokenize, find the end, parse."""
