"""Operations on a pool, the HTTP API that offers them to other machines, and that API's client."""
