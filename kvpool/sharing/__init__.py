"""What lets unlike engines share: chunk ids from tokens, and the translation between stored layouts."""
