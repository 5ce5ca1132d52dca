"""The third blind round: faulty losses written from the user docs alone, and their correct twins."""
