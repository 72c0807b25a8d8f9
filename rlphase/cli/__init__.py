"""The command line. `_main`, `_options`, `_messages` and `_workers` import no TensorFlow, so they answer at once."""
