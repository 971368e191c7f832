// Runs the kernels for hosted.py. A request is an operation and six numbers, and gets one back.
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

enum { ALLOCATE, FREE, WRITE, READ, MULTIPLY, READ_ROW, FORWARD, LOGITS };

int main(void) {
    intptr_t request[7], *a = request + 1;
    while (fread(request, sizeof request, 1, stdin)) {
        void *answer = NULL, **p = (void **)a;
        switch (request[0]) {
        case ALLOCATE:
            if (posix_memalign(&answer, CACHE_LINE, a[0])) return 1;
            memset(answer, 0xff, a[0]);  // NaN, so that reading what was never written shows
            break;
        case FREE: free(p[0]); break;
        case WRITE: if (fread(p[0], 1, a[1], stdin) != a[1]) return 1; break;
        case READ: fwrite(p[0], 1, a[1], stdout); break;
        case MULTIPLY: multiply(p[0], a[1], p[2], a[3], p[4], a[5]); break;
        case READ_ROW: read_row(p[0], a[1], p[2]); break;
        case FORWARD: forward(p[0], p[1], p[2], p[3]); break;
        case LOGITS: logits(p[0], p[1], a[2], p[3], p[4], a[5]); break;
        }
        fwrite(&answer, sizeof answer, 1, stdout);
        fflush(stdout);
    }
    return 0;
}
