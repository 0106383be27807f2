"""What every room needs: element types, the checks of arguments, and the table of array libraries. Private."""
