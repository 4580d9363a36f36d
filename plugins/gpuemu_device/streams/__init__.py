"""Streams, events and graphs: what is ordered before what. It knows neither torch nor a kernel language."""
