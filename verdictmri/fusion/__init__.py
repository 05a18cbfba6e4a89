"""Running torch code that treats each voxel alike as machine code, so that no equation is written a second time.

torch passes over all voxels once for each operation, and spends its time moving them to and from memory. Here a few
voxels at a time go through all operations, and stay in the processor's cache. The operations are noted by `recording`,
joined into loops by `planning`, and turned into code by `emission`. The way in is `fused.Fusion`.
"""
