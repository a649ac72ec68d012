"""Softmax regression on handwritten digits, in Flower, defended by Phalanx."""
