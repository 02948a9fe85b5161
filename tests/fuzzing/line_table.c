/* Puts the sampler's decoder of line tables within reach of ctypes. */
#include "cpython.h"

/* Fills in each code unit's line, or NO_LINE. Returns how many the table covers, up to `room`. */
ptrdiff_t decode(const uint8_t *table, ptrdiff_t size, int first_line, int64_t *lines,
                 ptrdiff_t room)
{
    const int64_t NO_LINE = INT64_MIN;
    LineDecoder decoder = {.line = first_line};
    ptrdiff_t done = 0;
    for (ptrdiff_t i = 0; i < size; i++) {
        line_decoder_feed(&decoder, table[i]);
        while (done < decoder.end && done < room)
            lines[done++] = decoder.has_no_line ? NO_LINE : decoder.line;
    }
    return done;
}

/* The line at one position, with all the skipping that the decoder allows. */
int64_t line_at(const uint8_t *table, ptrdiff_t size, int first_line, ptrdiff_t position)
{
    LineDecoder decoder = {.line = first_line};
    for (ptrdiff_t i = 0; i < size && decoder.end <= position;) {
        if (size - i >= 8 && line_decoder_skip(&decoder, table + i, position))
            i += 8;
        else
            line_decoder_feed(&decoder, table[i++]);
    }
    return decoder.has_no_line ? INT64_MIN : decoder.line;
}
