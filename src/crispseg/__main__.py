"""`python -m crispseg`"""

from crispseg.cli import main

main()
