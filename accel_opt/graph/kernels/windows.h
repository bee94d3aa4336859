// How windows slide over a batch of images, for convolution and pooling. windows.py fills this in.

#pragma once

#include <stdint.h>

enum Pass : int32_t { kForward, kImageGrad, kFilterGrad };

struct Windows {
  Pass pass;
  // Each part has its own run of the batch's images, and perhaps a thread.
  int32_t parts;
  int32_t batch, channels, height, width;
  int32_t out_channels, out_height, out_width;
  int32_t rows, columns, stride_y, stride_x, pad_top, pad_left;
  // Whether the images given have their channels first. All other images have them last.
  int32_t planar;

  int64_t first_of(int part) const { return int64_t(batch) * part / parts; }
  int64_t image_size() const { return int64_t(channels) * height * width; }
  int64_t positions() const { return int64_t(out_height) * out_width; }
  int64_t out_size() const { return positions() * out_channels; }
  int64_t window_size() const { return int64_t(channels) * rows * columns; }
};
