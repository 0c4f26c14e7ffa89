"""What `patch` is made of: probes that find a module's convention, and the code that then runs.

Pickles of patched models name `Weak`, `Guard`, `Norm`, `Verified`, `Attention`, `Rotation`, `Call`
and the functions that are bound to a module, so those keep their names and places. A new field goes
last, with a default.
"""
