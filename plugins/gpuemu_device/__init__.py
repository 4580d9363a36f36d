"""The emulated GPU. It knows no kernel language: engines bring those."""
