"""The ops of neural networks: convolution, pooling, normalisation, dropout and losses."""
