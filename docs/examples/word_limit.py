"""A criterion that ends an answer after a number of words."""

from pydantic import PositiveInt

from stopline import Criterion, Piece, Stop


class WordLimit(Criterion):
    def __init__(self, words: PositiveInt) -> None:
        self.words_left = words
        self.in_word = False

    def feed(self, piece: Piece) -> Stop | None:
        stop = None
        for index, char in enumerate(piece.text):
            if self.in_word and char.isspace():
                self.words_left -= 1
                if self.words_left <= 0 and stop is None:
                    stop = Stop(overshoot=len(piece.text) - index, finish_reason="length")
            self.in_word = not char.isspace()
        return stop
