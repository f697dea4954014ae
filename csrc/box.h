// The geometry of one predicted box against one true box.
#pragma once

#include "common.h"

namespace polia {

constexpr double kMatchThreshold = 0.5;  // a match needs an IoU above this
constexpr double kOverlapWeight = 0.7;
constexpr double kCentreWeight = 0.3;

struct Box {
  double x_min, y_min, x_max, y_max;
  POLIA_HD bool is_proper() const { return x_max > x_min && y_max > y_min; }
  POLIA_HD double area() const { return (x_max - x_min) * (y_max - y_min); }
};

struct ImageSize {
  double width, height;
};

POLIA_HD inline double iou(const Box& a, const Box& b) {
  const Box shared{larger(a.x_min, b.x_min), larger(a.y_min, b.y_min), smaller(a.x_max, b.x_max),
                   smaller(a.y_max, b.y_max)};
  if (!a.is_proper() || !b.is_proper() || !shared.is_proper()) return 0;
  return shared.area() / (a.area() + b.area() - shared.area());
}

POLIA_HD inline double confidence(const Box& box, const Box& truth, double overlap, ImageSize image) {
  const double dx = ((box.x_min + box.x_max) - (truth.x_min + truth.x_max)) / 2;
  const double dy = ((box.y_min + box.y_max) - (truth.y_min + truth.y_max)) / 2;
  const double diagonal = sqrt(image.width * image.width + image.height * image.height);
  const double closeness = 1 - (fabs(dx) + fabs(dy)) / diagonal;
  return smaller(larger(kOverlapWeight * overlap + kCentreWeight * closeness, 0), 1);
}

}  // namespace polia
