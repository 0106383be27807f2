"""Operations applied to a finished tile."""
