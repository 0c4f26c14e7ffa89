"""What `numbarope bench` measures. Rendering is not done here."""
