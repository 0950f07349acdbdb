"""For Meson: print the folder in which this Python looks for packages under a prefix, then the way to the libraries."""
import os
import site
import sys

prefix, libdir, fallback = sys.argv[1:]
searched = [folder for folder in site.getsitepackages() if folder.startswith(os.path.join(prefix, "lib"))]
package = os.path.join(prefix, searched[0] if searched else fallback, "tillite")
print(package)
print(os.path.relpath(os.path.join(prefix, libdir), package))
