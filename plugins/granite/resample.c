/* Interpolates with a sinc under a Kaiser window. It is flat to 88% of the lower Nyquist frequency,
 * and about 90 dB down from that frequency on. */
#include "resample.h"

#include <math.h>
#include <stdlib.h>

#define CUTOFF 0.94
#define KAISER_BETA 9.0

/* One side of the filter is tabled, finely enough for straight lines between the points. */
enum { CROSSINGS = 48, POINTS_PER_CROSSING = 512, POINTS = CROSSINGS * POINTS_PER_CROSSING };

static double bessel_i0(double x) {
    double sum = 1;
    double term = 1;
    for (int k = 1; term > 1e-12 * sum; k++) {
        term *= x * x / (4.0 * k * k);
        sum += term;
    }
    return sum;
}

static float *make_filter(void) {
    float *filter = calloc(POINTS + 2, sizeof *filter);
    double peak = bessel_i0(KAISER_BETA);
    for (int i = 0; filter && i < POINTS; i++) {
        double angle = M_PI * i / POINTS_PER_CROSSING;
        double along = (double)i / POINTS;
        double window = bessel_i0(KAISER_BETA * sqrt(1 - along * along)) / peak;
        filter[i] = (float)(i ? window * sin(angle) / angle : 1);
    }
    return filter;
}

/* `band` is the cutoff as a share of the input's Nyquist frequency. Beyond its ends is silence. */
static float sample_at(const float *filter, double band, const float *in, int64_t frames,
                       double position) {
    double reach = CROSSINGS / band;
    int64_t first = (int64_t)fmax(ceil(position - reach), 0);
    int64_t last = (int64_t)fmin(floor(position + reach), (double)(frames - 1));
    double sum = 0;
    for (int64_t i = first; i <= last; i++) {
        double point = fabs((double)i - position) * band * POINTS_PER_CROSSING;
        int below = (int)point;
        sum += in[i] * (filter[below] + (point - below) * (filter[below + 1] - filter[below]));
    }
    return (float)(sum * band);
}

static float *resample(const float *in, int64_t in_frames, int32_t from, int32_t to,
                       int64_t frames) {
    float *filter = make_filter();
    float *out = filter ? malloc((size_t)frames * sizeof *out) : NULL;
    double band = CUTOFF * fmin(1, (double)to / from);
    for (int64_t i = 0; out && i < frames; i++) {
        out[i] = sample_at(filter, band, in, in_frames, (double)(i * from) / to);
    }
    free(filter);
    return out;
}

static float *mix_down(const fr_clip *clip) {
    float *mono = calloc((size_t)clip->frames, sizeof *mono);
    for (int64_t i = 0; mono && i < clip->frames; i++) {
        double sum = 0;
        for (int32_t channel = 0; channel < clip->channels; channel++) {
            sum += clip->samples[i * clip->channels + channel];
        }
        mono[i] = (float)(sum / clip->channels);
    }
    return mono;
}

float *resample_to_mono(const fr_clip *clip, int32_t rate, int64_t *frames) {
    *frames = (clip->frames * rate + clip->rate - 1) / clip->rate;
    float *mono = mix_down(clip);
    if (!mono || clip->rate == rate) {
        return mono;
    }
    float *resampled = resample(mono, clip->frames, clip->rate, rate, *frames);
    free(mono);
    return resampled;
}
