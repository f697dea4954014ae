// The geometry of one predicted box against one true box.
#pragma once

#include "common.h"

namespace polia {

constexpr double kOverlapWeight = 0.7;
constexpr double kCentreWeight = 0.3;

struct Box {
  double x_min, y_min, x_max, y_max;
  POLIA_HD double area() const { return (x_max - x_min) * (y_max - y_min); }
};

struct ImageSize {
  double width, height;
};

// 0 or NaN where a box is empty, inverted or not finite. It has no branch: a CPU could not predict one.
POLIA_HD inline double iou(const Box& a, const Box& b) {
  const double width = smaller(a.x_max, b.x_max) - larger(a.x_min, b.x_min);
  const double height = smaller(a.y_max, b.y_max) - larger(a.y_min, b.y_min);
  const double intersection = positive_part(width) * positive_part(height);
  return intersection / (a.area() + b.area() - intersection);
}

POLIA_HD inline double confidence(const Box& box, const Box& truth, double overlap, ImageSize image) {
  const double dx = ((box.x_min + box.x_max) - (truth.x_min + truth.x_max)) / 2;
  const double dy = ((box.y_min + box.y_max) - (truth.y_min + truth.y_max)) / 2;
  const double diagonal = sqrt(image.width * image.width + image.height * image.height);
  const double closeness = 1 - (fabs(dx) + fabs(dy)) / diagonal;
  return smaller(larger(kOverlapWeight * overlap + kCentreWeight * closeness, 0), 1);
}

}  // namespace polia
